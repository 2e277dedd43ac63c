premium-*: premium
internal-*: internal
