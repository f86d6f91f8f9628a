"""What operators watch: metrics, logs and traces."""
