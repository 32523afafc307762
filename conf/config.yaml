defaults:
  - kvferry_schema
  - command
  - offload
  - _self_

host:
  size: 4GiB

hydra:
  help:
    header: |-
      kvferry config [SETTING=VALUE ...]
      Check settings and print them. output=vllm prints the JSON for --kv-transfer-config.
    footer: |
      Groups, chosen as group=option:
      $APP_CONFIG_GROUPS
