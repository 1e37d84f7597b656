"""The weights in other forms: master weights, the EMA, prediction and export."""
