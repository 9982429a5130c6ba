"""What every broker must do. A mark can only name a feature; durability tests carry none."""
