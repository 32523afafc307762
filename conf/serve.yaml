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
      kvferry serve model=NAME [SETTING=VALUE ...] [-- VLLM_FLAG ...]
      Run `vllm serve` with kvferry.
    footer: |
      Groups, chosen as group=option:
      $APP_CONFIG_GROUPS
