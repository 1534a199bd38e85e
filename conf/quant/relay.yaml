# relay.quantize's scheme. Its own keys go under quant.qconfig.
scheme: relay
