"""``python -m ssd_detector`` is ``ssd``, in the form that ``torchrun -m`` takes."""

from ssd_detector.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
