# Each target installs what it lacks, builds as you, and uses sudo only to install and to run.

export PATH := $(HOME)/.cargo/bin:$(PATH)
AS_ROOT := --config "target.'cfg(unix)'.runner = '$(CURDIR)/scripts/as-root'"

.PHONY: build demo test bench deb lint

build:
	@scripts/install build
	cargo build --locked --release

demo:
	@scripts/install build lab
	cargo run --locked --release $(AS_ROOT) -- demo

# `make test ONLY=masquerade` runs the tests with that in their name.
test:
	@scripts/install build lab test guest
	scripts/guest --prepare
	cargo test --locked --no-fail-fast $(AS_ROOT) -- $(ONLY)

# `make bench ONLY=offload` runs the benchmarks with that in their name.
bench:
	@scripts/install build lab test bench
	cargo bench --locked --bench '*' $(AS_ROOT) -- $(ONLY)

deb:
	@scripts/install build deb
	scripts/deb

lint:
	@scripts/install build lint
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources .ci/run scripts/* packaging/prerm
