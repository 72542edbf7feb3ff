"""How weights are sharded, and the collectives between devices."""
