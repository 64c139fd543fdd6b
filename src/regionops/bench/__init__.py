"""`regionops bench`: our operators beside their peers and the memory floor."""
