defaults:
  - kvferry_schema
  - command
  - _self_

hydra:
  help:
    header: |-
      kvferry bench suite=NAME [SETTING=VALUE ...]
      Measure kvferry beside its peers on this machine. plot=FILE also draws the result.
