"""The imputers: their stages, their held-out scores, their draws and their stored form."""
