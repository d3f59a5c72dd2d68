"""Training, evaluation and publishing. Run `python -m train --help`."""
