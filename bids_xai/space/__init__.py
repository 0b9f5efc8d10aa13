"""Images in space: grids, resampling, transforms, templates and the atlas."""
