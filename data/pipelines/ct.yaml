# An abdominal CT for inference. The command loads each scan, so no loader is listed.
- _target_: ScaleIntensityRange
  a_min: -175
  a_max: 250
  b_min: 0.0
  b_max: 1.0
  clip: true
- _target_: CropForeground
- _target_: Orientation
  axcodes: RAS
- _target_: Spacing
  pixdim: [1.5, 1.5, 2.0]
- _target_: DivisiblePad
  k: 16
