# Helm values beside the SR-IOV or NVIDIA network operator, which keeps the VFs and the networks.
# operator-networks.yaml chains the plugin in those.
devicePlugin:
  enabled: false
nri:
  enabled: true
