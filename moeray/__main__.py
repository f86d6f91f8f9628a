"""`python -m moeray`, for a checkout that is not installed."""

from moeray.serving.cli import main

if __name__ == "__main__":
    main()
