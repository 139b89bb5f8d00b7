"""Devices, hosts, sharding, paths and the hub, and every choice that depends on the platform."""
