# Needs data.root, which holds train/ for calibration and val/ for scoring.
kind: imagenet
