# shellcheck shell=sh
# What the scripts need to know about this machine's apt sources.

# Prints the release's name, such as bookworm.
debian_release() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

# Prints where apt gets a suite from, or nothing if it does not.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field
    apt-get indextargets --format '$(REPO_URI)' "Codename: $1" | head -n 1
}
