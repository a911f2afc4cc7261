// The race by which a category is drawn: the largest weight / E wins, for exponential E.
const float LEAST_NORMAL = 1.17549435e-38;

// The winners have the smallest of these, where a driver's log is least exact.
float exponential(uint word) {
  float u = (float(word) + 0.5) / 4294967296.0;
  float series = u + u * u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5 + u / 6))));
  return u < 0.0625 ? series : -log((float(~word) + 0.5) / 4294967296.0);
}

float speed_of(float weight, uint word) {
  return max(weight / exponential(word), LEAST_NORMAL);
}
