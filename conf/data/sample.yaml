# The embedded photos: 64 to calibrate on, and 41 to score.
kind: sample
