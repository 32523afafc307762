# What the list under "kvferry" in vLLM's kv_connector_extra_config overrides.
defaults:
  - kvferry_schema
  - offload
  - _self_
