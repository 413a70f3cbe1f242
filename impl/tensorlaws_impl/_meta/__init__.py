"""The machinery behind MetaTensor: device rules, meta kernels and the layouts of real kernels."""
