"""The imputers, the stages that they are made of, and their scoring."""
