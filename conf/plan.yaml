defaults:
  - kvferry_schema
  - command
  - _self_

host:
  size: 4GiB

hydra:
  help:
    header: |-
      kvferry plan model=NAME_OR_DIR [SETTING=VALUE ...]
      Say what a host memory budget holds, from the model's config.json alone.
