"""Failover, circuit breaking and load balancing."""
