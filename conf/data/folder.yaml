# Needs data.root: your own images. Unless it holds val/, some are held out for calibration.
kind: folder
