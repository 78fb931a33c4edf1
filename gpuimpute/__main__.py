"""``python -m gpuimpute``."""

from gpuimpute.cli import main

if __name__ == "__main__":
    main()
