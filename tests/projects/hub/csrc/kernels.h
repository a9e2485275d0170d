#pragma once

// Each of these returns a number that only the right flags and include folders can give it.
int text_length();
int host_value();
int hopper_value();
int ampere_value();

int fill_with_ones(float* out, int count);
