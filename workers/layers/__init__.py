"""The layers that models are made of. Each owns its sharding, its quantisation and its cache."""
