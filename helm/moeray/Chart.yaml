apiVersion: v2
name: moeray
description: Fast serving of mixture-of-experts language models on Ray
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
