"""What the tiers on other hosts share: addresses, channels, RDMA devices, driver processes."""
