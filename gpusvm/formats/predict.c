
#define ONE_VS_ONE 1
#define ONE_VS_REST 2
#define ONE_CLASS 3
#define REGRESSION 4
#define MULTILABEL 5

#define LINEAR 1
#define POLY 2
#define RBF 3
#define SIGMOID 4
#define LAPLACIAN 5
#define CHI2 6
#define PRECOMPUTED 7
#define FOURIER 8
#define TABLE 9

#define NEVER 1
#define INTO_A_COPY 2
#define WHEN_READ 3

#if SCALED == WHEN_READ
#define FEATURE(j) scaled(x[j], j)
#else
#define FEATURE(j) x[j]
#endif

/* A model is a weighted sum of N_TERMS functions of x, or a table. */

#define OF_DISTANCE (TERM == RBF || TERM == LAPLACIAN || TERM == CHI2)

#if TERM == PRECOMPUTED

#define term(x, sums, i) ((void)sums, (double)FEATURE(columns[i]))

#elif TERM != TABLE

/* One feature's share of a distance or a dot product. */
static inline double share(double a, double b) {
#if TERM == RBF
  return (a - b) * (a - b);
#elif TERM == LAPLACIAN
  return fabs(a - b);
#elif TERM == CHI2
  return a + b > 0 ? (a - b) * ((a - b) / (a + b)) : 0;
#else
  return a * b;
#endif
}

#if SPARSE

/* sums[0] is that of x and a vector of zeros. */
static double sum_of_shares(const REAL* x, const double* sums, long i) {
  double sum = 0;
  long at = starts[i];
  if (!OF_DISTANCE || GAMMA * sums[0] < 1e4) {
    for (; at < starts[i + 1]; ++at) {
      const double feature = FEATURE(columns[at]);
      sum += share(feature, vectors[at]) - (OF_DISTANCE ? share(feature, 0) : 0);
    }
    return sum + sums[0];
  }
  /* Far from the origin, that subtraction would cancel too many digits. */
  for (long j = 0; j < N_FEATURES; ++j) {
    sum += share(FEATURE(j), at < starts[i + 1] && columns[at] == j ? vectors[at++] : 0);
  }
  return sum;
}

#else

/* BLOCK vectors are stored together, a feature at a time, so that their sums run side by side in
 * SIMD lanes. The first of a block fills `sums` for the others, so i must count up from 0. */
static double sum_of_shares(const REAL* x, double* sums, long i) {
  if (i % BLOCK == 0) {
    double found[BLOCK] = {0};
    for (long j = 0; j < N_FEATURES; ++j) {
      const double feature = FEATURE(j);
      const long at = i * N_FEATURES + j * BLOCK;
      for (int k = 0; k < BLOCK; ++k) found[k] += share(feature, vectors[at + k]);
    }
    for (int k = 0; k < BLOCK; ++k) sums[k] = found[k];
  }
  return sums[i % BLOCK];
}

#endif

static double term(const REAL* x, double* sums, long i) {
  const double sum = sum_of_shares(x, sums, i);
#if OF_DISTANCE
  return exp(-GAMMA * sum);
#elif TERM == FOURIER
  return cos(sum + phases[i]);
#else
  const double inner = GAMMA * sum + COEF0;
  return TERM == POLY ? pow(inner, DEGREE) : TERM == SIGMOID ? tanh(inner) : sum;
#endif
}

#endif

#if RULE == ONE_VS_ONE
/* Pairs of classes i < j come in lexicographic order, and a positive value favours i. */
static long pair(long i, long j) {
  const long low = i < j ? i : j, high = i < j ? j : i;
  return low * (2 * N_CLASSES - low - 1) / 2 + high - low - 1;
}
#endif

/* Returns 0 if the model does not cover x. */
static int find_values(const REAL* x, double* values) {
  long i, j;
  for (j = 0; j < N_FEATURES; ++j) {
    if (!isfinite(FEATURE(j)) || (TERM == CHI2 && FEATURE(j) < 0)) return 0;
  }
#if TERM == TABLE
  long cell = 0;
  for (j = 0; j < N_FEATURES; ++j) {
    long low = starts[j], high = starts[j + 1] - 1;
    while (low < high) {
      i = low + (high - low) / 2;
      if (levels[i] < (float)FEATURE(j)) {
        low = i + 1;
      } else {
        high = i;
      }
    }
    if (levels[low] != (float)FEATURE(j)) return 0;
    cell = cell * (starts[j + 1] - starts[j]) + low - starts[j];
  }
  for (j = 0; j < N_VALUES; ++j) values[j] = table[cell * N_VALUES + j];
#else
  double sums[BLOCK] = {0};
#if SPARSE && OF_DISTANCE
  for (j = 0; j < N_FEATURES; ++j) sums[0] += share(FEATURE(j), 0);
#endif
  for (j = 0; j < N_VALUES; ++j) values[j] = intercept[j];
#if LAYOUT_BY_CLASS
  for (long own = 0; own < N_CLASSES; ++own) {
    for (i = segments[own]; i < segments[own + 1]; ++i) {
      const double value = term(x, sums, i);
      for (j = 0; j < N_CLASSES - 1; ++j) {
        values[pair(own, j + (j >= own))] += value * coef[i * (N_CLASSES - 1) + j];
      }
    }
  }
#elif LAYOUT_DIRECT
  for (i = 0; i < N_TERMS; ++i) values[i] += term(x, sums, i);
#else
  for (i = 0; i < N_TERMS; ++i) {
    const double value = term(x, sums, i);
    for (j = 0; j < N_VALUES; ++j) values[j] += value * coef[i * N_VALUES + j];
  }
#endif
#endif
  return 1;
}

#if TEMPERED

/* A class's share is one over the sum of all classes' odds against it. */
static void find_probabilities(double* values, REAL* probabilities) {
  double against[N_CLASSES] = {0}, total = 0;
  long i;
  for (i = 0; i < N_CLASSES; ++i) {
    for (long j = i + 1; j < N_CLASSES; ++j) {
      const long p = pair(i, j);
      const double odds = exp(fmax(fmin(slope[p] * values[p] + offset[p], MOST_ODDS), -MOST_ODDS));
      against[i] += odds;
      against[j] += 1 / odds;
    }
    total += 1 / (1 + against[i]);
  }
  for (i = 0; i < N_CLASSES; ++i) probabilities[i] = (REAL)(1 / (1 + against[i]) / total);
}

#elif PROBABILITIES && RULE == ONE_VS_ONE

static double against(const double* chance, long i, long j) {
  return i < j ? chance[pair(i, j)] : 1 - chance[pair(i, j)];
}

/* Platt's sigmoids, then pairwise coupling (Wu, Lin and Weng, 2004). Overwrites `chance`. */
static void find_probabilities(double* chance, REAL* probabilities) {
  double p[N_CLASSES], Qp[N_CLASSES], diagonal[N_CLASSES];
  long i, j;
  for (i = 0; i < N_VALUES; ++i) {
    chance[i] = fmin(fmax(1 / (1 + exp(slope[i] * chance[i] + offset[i])), 1e-7), 1 - 1e-7);
  }
  for (i = 0; i < N_CLASSES; ++i) {
    p[i] = COUPLES ? 1.0 / N_CLASSES : against(chance, i, 1 - i);
    for (diagonal[i] = 0, j = 0; j < N_CLASSES; ++j) {
      if (j != i) diagonal[i] += against(chance, j, i) * against(chance, j, i);
    }
  }
#define Q(i, j) ((i) == (j) ? diagonal[i] : -against(chance, i, j) * against(chance, j, i))
  for (long sweep = 0; COUPLES && (sweep < 100 || sweep < N_CLASSES); ++sweep) {
    double pQp = 0, worst = 0, total = 1;
    for (i = 0; i < N_CLASSES; ++i) {
      for (Qp[i] = 0, j = 0; j < N_CLASSES; ++j) Qp[i] += Q(i, j) * p[j];
      pQp += p[i] * Qp[i];
    }
    for (i = 0; i < N_CLASSES; ++i) worst = fmax(worst, fabs(Qp[i] - pQp));
    if (worst < 0.005 / N_CLASSES) break;
    for (long turn = 0; turn < N_CLASSES; ++turn) {
      const long t = order[turn];
      const double before = Qp[t], step = (pQp / total - before) / diagonal[t];
      for (j = 0; j < N_CLASSES; ++j) Qp[j] += step * Q(t, j);
      pQp += step * (before + Qp[t]);
      p[t] += step;
      total += step;
    }
    for (i = 0; i < N_CLASSES; ++i) p[i] /= total;
  }
  for (i = 0; i < N_CLASSES; ++i) probabilities[i] = (REAL)p[i];
}

#elif PROBABILITIES && RULE == ONE_CLASS

static void find_probabilities(double* values, REAL* probabilities) {
  int reached = 0;
  while (reached < N_MARKS && values[0] >= marks[reached]) ++reached;
  probabilities[0] = (REAL)(1 - mark_levels[reached]);
  probabilities[1] = (REAL)mark_levels[reached];
}

#elif PROBABILITIES && RULE == MULTILABEL

static void find_probabilities(double* values, REAL* probabilities) {
  for (long i = 0; i < N_VALUES; ++i) {
#if SIGMOIDS
    values[i] = values[i] * slope[i] + offset[i];
#endif
    probabilities[i] = (REAL)(exp(fmin(values[i], 0)) / (1 + exp(-fabs(values[i]))));
  }
}

#elif PROBABILITIES

/* Each class's exponential or sigmoid over their sum, in logarithms so that the sum is in range. */
static void find_probabilities(double* values, REAL* probabilities) {
  double logs[N_CLASSES], largest = -HUGE_VAL, total = 0;
  long i;
#if SIGMOIDS
  for (i = 0; i < N_VALUES; ++i) values[i] = values[i] * slope[i] + offset[i];
#endif
  for (i = 0; i < N_CLASSES; ++i) {
    const double value = N_VALUES > 1 ? values[i % N_VALUES] : i ? values[0] : -values[0];
    logs[i] = SOFTMAX ? value : fmin(value, 0) - log1p(exp(-fabs(value)));
    largest = fmax(largest, logs[i]);
  }
  for (i = 0; i < N_CLASSES; ++i) total += exp(logs[i] - largest);
  for (i = 0; i < N_CLASSES; ++i) probabilities[i] = (REAL)(exp(logs[i] - largest) / total);
}

#endif

int PREDICT(const REAL* x, REAL* scores, REAL* probabilities) {
  double values[N_VALUES];
  long i, best = 0;
#if SCALED == INTO_A_COPY
  REAL copy[N_FEATURES];
  for (i = 0; i < N_FEATURES; ++i) copy[i] = scaled(x[i], i);
  x = copy;
#endif
  if (!find_values(x, values)) return -1;

#if RULE == ONE_VS_ONE
  double votes[N_CLASSES] = {0}, wins[N_CLASSES] = {0}, balance[N_CLASSES] = {0};
  for (i = 0; i < N_CLASSES; ++i) {
    for (long j = i + 1; j < N_CLASSES; ++j) {
      const long a = order[i], b = order[j];
      const double value = a < b ? values[pair(a, b)] : -values[pair(a, b)];
      votes[value > 0 ? a : b] += 1;
      /* As in scikit-learn, the scores count a value of zero for the lower class. */
      wins[value > 0 || (value == 0 && a < b) ? a : b] += 1;
      balance[a] += value;
      balance[b] -= value;
    }
  }
  for (i = 0; i < N_CLASSES; ++i) balance[i] = wins[i] + balance[i] / (3 * (fabs(balance[i]) + 1));
  const double* merit = BREAK_TIES ? balance : votes;
  for (best = order[0], i = 1; i < N_CLASSES; ++i) {
    if (merit[order[i]] > merit[best]) best = order[i];
  }
  for (i = 0; scores && i < N_SCORES; ++i) {
    scores[i] = (REAL)(N_CLASSES == 2 ? -values[0] : PAIR_SCORES ? values[i] : balance[i]);
  }
#else
#if RULE == MULTILABEL
  for (i = 0; i < N_VALUES; ++i) best += values[i] > 0;
#elif RULE != REGRESSION && N_VALUES == 1
  best = values[0] == 0 ? order[1] : values[0] > 0;
#elif RULE != REGRESSION
  for (best = order[0], i = 1; i < N_CLASSES; ++i) {
    if (values[order[i]] > values[best]) best = order[i];
  }
#endif
  for (i = 0; scores && i < N_SCORES; ++i) scores[i] = (REAL)values[i];
#endif

#if PROBABILITIES
  if (probabilities) find_probabilities(values, probabilities);
#else
  (void)probabilities;
#endif
  return (int)best;
}
