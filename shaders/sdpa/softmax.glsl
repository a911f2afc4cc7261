// Scores stay in natural units, since masks hold values that would overflow in base 2.

// A fused product would differ from the rounded one that became its row's maximum, which for a huge
// score is enough to overflow the weight.
float scaled(float product, float scale) {
  if (COSTLY_PRECISE) return product * scale;
  precise float score = product * scale;
  return score;
}

float weight_of(float score, float reference) {
  return exp2((score - reference) * LOG2_E);
}

// A query with nothing to see gives zeros.
float normalizer(float sum) {
  return sum == 0 ? 0 : 1 / sum;
}

float log_sum_exp(float reference, float sum) {
  return sum == 0 ? 0 : reference + log(sum);
}
