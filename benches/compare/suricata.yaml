%YAML 1.1
---
# Suricata's stock settings, but inline on one thread a port, and logging only alerts, as xskfw does.
include: /etc/suricata/suricata.yaml

runmode: workers
unix-command:
  enabled: no
stats:
  enabled: no
capture:
  disable-offloading: no
outputs:
  - fast:
      enabled: yes
      filename: fast.log
  - eve-log:
      enabled: yes
      filename: eve.json
      types: [alert]
nfq:
  batchcount: 20
af-packet:
  - { interface: lan, copy-iface: wan, cluster-id: 98 }
  - { interface: wan, copy-iface: lan, cluster-id: 97 }
  - interface: default
    copy-mode: ips
    cluster-type: cluster_flow
    threads: 1
    defrag: no
    use-mmap: yes
    ring-size: 4096
