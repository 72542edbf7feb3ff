"""Everything that talks to Ray: the cluster, placement groups and host actors."""
