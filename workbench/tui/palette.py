"""Okabe and Ito's colours, which colour-blind people can tell apart."""

TRAIN = "#56b4e9"
EVAL = "#e69f00"
RATE = "#cc79a7"
GRADIENT = "#009e73"
SPEED = "#56b4e9"
SCALE = "#f0e442"
BAD = "#ff6e3a"
