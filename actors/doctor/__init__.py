"""`tandem doctor --gpu`: checks that need no Ray, no SGLang and no download."""
