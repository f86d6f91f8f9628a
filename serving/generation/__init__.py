"""The one request that every protocol becomes, and the one stream of deltas that answers it."""
