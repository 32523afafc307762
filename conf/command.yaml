# What every command shares: Hydra prints nothing of its own and leaves no folder behind.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    footer: ""
    template: |
      ${hydra.help.header}

      Settings, changed as key.subkey=value:

      $CONFIG
      ${hydra.help.footer}--hydra-help lists Hydra's own flags, such as --cfg job and --multirun.
