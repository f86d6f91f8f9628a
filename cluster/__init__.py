"""What coordinates: scheduling, placement and supervision."""
