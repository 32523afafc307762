defaults:
  - kvferry_schema
  - command
  - offload
  - _self_

host:
  size: 4GiB

model: HuggingFaceTB/SmolLM2-135M-Instruct

hydra:
  help:
    header: |-
      kvferry demo [SETTING=VALUE ...]
      Time a cold prompt, a hit in vLLM's own cache and a restore from host memory.
    footer: |
      Groups, chosen as group=option:
      $APP_CONFIG_GROUPS
