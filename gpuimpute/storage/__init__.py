"""The model file: its container, the tags of what it holds, and their upgrades."""
