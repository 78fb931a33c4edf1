"""One reader and writer for each file format. `formats` lists them, and opens any input."""
