source: timm
name: mobilenetv3_small_100.lamb_in1k
