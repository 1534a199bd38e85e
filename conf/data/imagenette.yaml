# Ten easy classes of ImageNet, downloaded on first use.
kind: imagenette
