"""moeray serves mixture-of-experts language models on a Ray cluster."""
