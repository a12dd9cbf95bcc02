// `chain`, and the programs of bench/workloads/loops.cpp: plain loops of fixed sizes that call
// libm, with gradients derived by hand, and arrays laid out so that the compiler can use vectors.
#pragma once

#include <array>
#include <cstring>

#include "case.h"

template <int Rows, int Columns, class T = float>
using Matrix = std::array<std::array<T, Columns>, Rows>;

template <class Array>
Array read(const Case& given, int index) {
  Array values;
  std::memcpy(&values, given.input<void>(index), sizeof values);
  return values;
}

void write(const Case& given, int index, const auto& values) {
  std::memcpy(given.output<void>(index), &values, sizeof values);
}

template <class T, size_t Rows, size_t Columns>
auto transposed(const std::array<std::array<T, Columns>, Rows>& a) {
  Matrix<Columns, Rows, T> result;
  for (size_t i = 0; i < Rows; ++i) {
    for (size_t j = 0; j < Columns; ++j) result[j][i] = a[i][j];
  }
  return result;
}

template <class T, size_t Rows, size_t Inner, size_t Columns>
auto operator*(const std::array<std::array<T, Inner>, Rows>& a,
               const std::array<std::array<T, Columns>, Inner>& b) {
  Matrix<Rows, Columns, T> result;
  for (size_t i = 0; i < Rows; ++i) {
    std::array<T, Columns> row{};
    for (size_t k = 0; k < Inner; ++k) {
#pragma omp simd
      for (size_t j = 0; j < Columns; ++j) row[j] += a[i][k] * b[k][j];
    }
    result[i] = row;
  }
  return result;
}

/// `a + factor * b`
template <class T, size_t Rows, size_t Columns>
auto added(std::array<std::array<T, Columns>, Rows> a, T factor,
           const std::array<std::array<T, Columns>, Rows>& b) {
  for (size_t i = 0; i < Rows; ++i) {
    for (size_t j = 0; j < Columns; ++j) a[i][j] += factor * b[i][j];
  }
  return a;
}

template <size_t Size>
float dot(const std::array<float, Size>& a, const std::array<float, Size>& b) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < Size; ++i) total += a[i] * b[i];
  return total;
}

inline void chain(const Case& given) {
  const float* x = given.input(0);
  float* y = given.output(0);
  const int64_t count = given.batch;
#pragma omp parallel for simd num_threads(given.threads)
  for (int64_t i = 0; i < count; ++i)
    y[i] = (std::abs((std::max((x[i] * 1.5F) + 0.25F, 0.F) * x[i]) - 0.5F) * 0.75F) + x[i];
}

inline void rollout(const Case& given) {
  constexpr float gravity = 9.8, pole_mass = 0.1, mass = 1.1, half_length = 0.5, dt = 0.02;
  constexpr float moment = pole_mass * half_length / mass;
  struct Saved {
    float x, v, angle, spin, squashed, sine, cosine, push, turn, inertia;
  };
  static std::vector<Saved> saved(given.batch);
  const auto k = read<std::array<float, 4>>(given, 0);
  float x = *given.input(1), v = *given.input(2), angle = *given.input(3), spin = *given.input(4);
  for (Saved& step : saved) {
    const float squashed = std::tanh(k[0] * x + k[1] * v + k[2] * angle + k[3] * spin);
    const float sine = std::sin(angle), cosine = std::cos(angle);
    const float push = 10 / mass * squashed + moment * spin * spin * sine;
    const float inertia = half_length * 4 / 3 - moment * cosine * cosine;
    const float turn = (gravity * sine - push * cosine) / inertia;
    step = {x, v, angle, spin, squashed, sine, cosine, push, turn, inertia};
    x += dt * v;
    v += dt * (push - moment * turn * cosine);
    angle += dt * spin;
    spin += dt * turn;
  }
  // Each d_ is the cost's derivative in that quantity.
  std::array<float, 4> d_k{};
  float d_x = 0, d_v = 0, d_angle = 0, d_spin = 0;
  for (auto s = saved.rbegin(); s != saved.rend(); ++s) {
    const float d_acceleration = dt * d_v;
    const float d_torque = (dt * d_spin - d_acceleration * moment * s->cosine) / s->inertia;
    const float d_push = d_acceleration - d_torque * s->cosine;
    const float d_sine = d_torque * gravity + d_push * moment * s->spin * s->spin;
    const float d_cosine =
        d_torque * (2 * moment * s->turn * s->cosine - s->push) - d_acceleration * moment * s->turn;
    const float d_policy = d_push * (10 / mass * (1 - s->squashed * s->squashed));
    d_k = {d_k[0] + d_policy * s->x, d_k[1] + d_policy * s->v, d_k[2] + d_policy * s->angle,
           d_k[3] + d_policy * s->spin};
    d_v += dt * d_x + d_policy * k[1];
    d_x += 0.2F * s->x + d_policy * k[0];
    d_spin += dt * d_angle + d_push * (2 * moment * s->spin * s->sine) + d_policy * k[3];
    d_angle += 2 * s->angle + d_sine * s->cosine - d_cosine * s->sine + d_policy * k[2];
  }
  write(given, 0, d_k);
}

inline void nbody(const Case& given) {
  auto x = transposed(read<Matrix<16, 3>>(given, 0));
  auto v = transposed(read<Matrix<16, 3>>(given, 1));
  for (int64_t step = 0; step < given.batch; ++step) {
    Matrix<3, 16> pull{};
    for (int j = 0; j < 16; ++j) {
#pragma omp simd
      for (int i = 0; i < 16; ++i) {
        const float dx = x[0][j] - x[0][i], dy = x[1][j] - x[1][i], dz = x[2][j] - x[2][i];
        const float r = 1 / std::sqrt(dx * dx + dy * dy + dz * dz + 0.25F);
        pull[0][i] += dx * (r * r * r);
        pull[1][i] += dy * (r * r * r);
        pull[2][i] += dz * (r * r * r);
      }
    }
    v = added(v, 0.001F / 16, pull);
    x = added(x, 0.001F, v);
  }
  write(given, 0, transposed(x));
  write(given, 1, transposed(v));
}

inline void hmc(const Case& given) {
  const auto features = transposed(read<Matrix<200, 10>>(given, 0));
  const float* labels = given.input(1);
  auto q = read<Matrix<1, 10>>(given, 2);
  auto p = read<Matrix<1, 10>>(given, 3);
  for (int64_t step = 0; step < given.batch; ++step) {
    q = added(q, 0.01F, p);
    std::array<float, 200> misses = (q * features)[0];
    for (float& miss : misses) miss = std::exp(-miss);
    for (int i = 0; i < 200; ++i) misses[i] = 1 / (1 + misses[i]) - labels[i];
    for (int j = 0; j < 10; ++j) p[0][j] -= 0.02F * (dot(features[j], misses) + q[0][j]);
    q = added(q, 0.01F, p);
  }
  write(given, 0, q);
  write(given, 1, p);
}

// Each point's value, slope and curvature go forward together, as three rows.
inline void pinn(const Case& given) {
  const float *x = given.input(0), *first = given.input(1), *last = given.input(3);
  const auto middle = read<Matrix<32, 32>>(given, 2);
  Matrix<32, 32> gradient{};
  for (int64_t point = 0; point < given.batch; ++point) {
    Matrix<3, 32> h;
    for (int i = 0; i < 32; ++i) h[0][i] = std::tanh(x[point] * first[i]);
    for (int i = 0; i < 32; ++i) {
      h[1][i] = first[i] * (1 - h[0][i] * h[0][i]);
      h[2][i] = -2 * first[i] * h[0][i] * h[1][i];
    }
    const Matrix<3, 32> z = h * middle;
    std::array<float, 32> t;
    for (int j = 0; j < 32; ++j) t[j] = std::tanh(z[0][j]);
    Matrix<3, 32> d_z;  // The derivatives of u''.
    float miss = std::sin(x[point]);
#pragma omp simd reduction(+ : miss)
    for (int j = 0; j < 32; ++j) {
      const float slope = last[j] * (1 - t[j] * t[j]);
      miss += slope * (z[2][j] - 2 * t[j] * z[1][j] * z[1][j]);
      d_z[0][j] = slope * ((6 * t[j] * t[j] - 2) * z[1][j] * z[1][j] - 2 * t[j] * z[2][j]);
      d_z[1][j] = slope * -4 * t[j] * z[1][j];
      d_z[2][j] = slope;
    }
    const float d_miss = 2 * miss / static_cast<float>(given.batch);
    for (int i = 0; i < 32; ++i) {
#pragma omp simd
      for (int j = 0; j < 32; ++j)
        gradient[i][j] +=
            d_miss * (h[0][i] * d_z[0][j] + h[1][i] * d_z[1][j] + h[2][i] * d_z[2][j]);
    }
  }
  write(given, 0, gradient);
}

inline void rk4(const Case& given) {
  constexpr float dt = 0.01;
  struct Point {
    float x, y, z;
  };
  const auto rate = [](Point p) {
    return Point{10 * (p.y - p.x), p.x * (10 - p.z) - p.y, p.x * p.y - 8.F / 3 * p.z};
  };
  const auto moved = [](Point p, float by, Point k) {
    return Point{p.x + by * k.x, p.y + by * k.y, p.z + by * k.z};
  };
  auto state = transposed(read<Matrix<256, 3>>(given, 0));
  for (int64_t step = 0; step < given.batch; ++step) {
    for (int i = 0; i < 256; ++i) {
      const Point p{state[0][i], state[1][i], state[2][i]};
      const Point k1 = rate(p);
      const Point k2 = rate(moved(p, dt / 2, k1));
      const Point k3 = rate(moved(p, dt / 2, k2));
      const Point k4 = rate(moved(p, dt, k3));
      const Point next = moved(p, dt / 6, moved(moved(moved(k1, 2, k2), 2, k3), 1, k4));
      state[0][i] = next.x;
      state[1][i] = next.y;
      state[2][i] = next.z;
    }
  }
  write(given, 0, transposed(state));
}

// Whole rows are updated, at a rate of zero on the borders, so that no vector is partly filled.
inline void heat(const Case& given) {
  alignas(64) std::array<std::array<float, 64 * 64>, 2> grids;
  grids[0] = grids[1] = read<std::array<float, 64 * 64>>(given, 0);
  std::array<float, 64> rate{};
  std::fill(rate.begin() + 1, rate.end() - 1, 0.2F);
  for (int64_t step = 0; step < given.batch; ++step) {
    for (int i = 1; i < 63; ++i) {
      const float* u = &grids[step % 2][64 * i];
      float* next = &grids[1 - step % 2][64 * i];
#pragma omp simd
      for (int j = 0; j < 64; ++j)
        next[j] = u[j] + rate[j] * (u[j - 64] + u[j + 64] + u[j - 1] + u[j + 1] - 4 * u[j]);
    }
  }
  write(given, 0, grids[given.batch % 2]);
}

inline void kalman(const Case& given) {
  const auto f = read<Matrix<4, 4, double>>(given, 0), q = read<Matrix<4, 4, double>>(given, 2);
  const auto h = read<Matrix<2, 4, double>>(given, 1);
  const auto r = read<Matrix<2, 2, double>>(given, 3);
  const auto f_t = transposed(f);
  const auto h_t = transposed(h);
  auto x = read<Matrix<1, 4, double>>(given, 4);  // A row.
  auto p = read<Matrix<4, 4, double>>(given, 5);
  const auto* readings = given.input<Matrix<1, 2, double>>(6);
  auto* estimates = given.output<Matrix<1, 4, double>>(0);
  for (int64_t step = 0; step < given.batch; ++step) {
    x = x * f_t;
    p = added(f * p * f_t, 1.0, q);
    const auto cross = p * h_t;
    const auto s = added(h * cross, 1.0, r);
    const double scale = 1 / (s[0][0] * s[1][1] - s[0][1] * s[1][0]);
    const auto gain = cross * Matrix<2, 2, double>{{{scale * s[1][1], -scale * s[0][1]},
                                                    {-scale * s[1][0], scale * s[0][0]}}};
    x = added(x, 1.0, added(readings[step], -1.0, x * h_t) * transposed(gain));
    p = added(p, -1.0, gain * (h * p));
    estimates[step] = x;
  }
  write(given, 1, p);
}

inline void pendulums(const Case& given) {
  constexpr float gravity = 9.8, damping = 0.1, stiffness = 4, dt = 0.005;
  auto angles = read<std::array<float, 16>>(given, 0);
  auto spins = read<std::array<float, 16>>(given, 1);
  for (int64_t step = 0; step < given.batch; ++step) {
    for (int i = 0; i < 16; ++i) {
      float torque = -gravity * std::sin(angles[i]) - damping * spins[i];
      if (i > 0) torque += stiffness * (angles[i - 1] - angles[i]);
      if (i < 15) torque += stiffness * (angles[i + 1] - angles[i]);
      spins[i] += dt * torque;
    }
    for (int i = 0; i < 16; ++i) angles[i] += dt * spins[i];
  }
  write(given, 0, angles);
  write(given, 1, spins);
}

inline void sinkhorn(const Case& given) {
  alignas(64) auto kernel = read<Matrix<32, 48>>(given, 0);
  for (auto& row : kernel) {
    for (float& entry : row) entry = std::exp(entry / -0.07F);
  }
  alignas(64) const auto kernel_t = transposed(kernel);
  const float *rows = given.input(1), *columns = given.input(2);
  Matrix<1, 32> u;
  Matrix<1, 48> v;
  v[0].fill(1);
  float error = 1;
  for (int64_t step = 0; error > 1e-5F && step < given.batch; ++step) {
    u = v * kernel_t;
    for (int i = 0; i < 32; ++i) u[0][i] = rows[i] / u[0][i];
    const auto totals = (u * kernel)[0];
    error = 0;
#pragma omp simd reduction(+ : error)
    for (int j = 0; j < 48; ++j) {
      error += std::abs(v[0][j] * totals[j] - columns[j]);
      v[0][j] = columns[j] / totals[j];
    }
  }
  for (int i = 0; i < 32; ++i) {
    for (int j = 0; j < 48; ++j) kernel[i][j] *= u[0][i] * v[0][j];
  }
  write(given, 0, kernel);
}
