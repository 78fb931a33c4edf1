"""The stages that methods are made of, one to a file. `base.py` says what a stage is."""
