"""INT8, FP8 and INT4: calibrate, choose each layer's scales and weights, write Q/DQ, and measure the loss."""
