// Attention in float64: one pass over the queries, then one over the keys.
#include "dev/tests/ops/attention.h"
#include "dev/tests/ops/reference.h"

typedef struct reference {
    const attention_case *c;
    int64_t size;
    const double *q, *k, *v, *dout;
    double *q_squares, *k_squares, *v_squares, *out_squares, *dout_squares; // of each row
    double *scores; // a row for each team of queries
    double *deltas; // dout . out
    attention_results results;
} reference;

static bool sees(const attention_case *c, int64_t sequence, int64_t query, int64_t key) {
    if (key > query + c->spec->earlier_keys) return false;
    if (c->spec->window && query + c->spec->earlier_keys - key >= c->spec->window) return false;
    if (c->key_mask && c->key_mask[sequence * c->key_length + key]) return false;
    return !c->document_starts || key >= c->document_starts[sequence * c->spec->length + query];
}

// One query and one key, by their rows.
typedef struct pair {
    double p, dscore;
    double dscore_squared; // what it would typically be without cancellation
} pair;

static double score_of(const reference *r, int64_t q, int64_t k) {
    return r->c->scale * op_dot(r->q + q * r->size, r->k + k * r->size, r->size);
}

static pair pair_of(const reference *r, int64_t q, int64_t k, double p) {
    double dp = op_dot(r->dout + q * r->size, r->v + k * r->size, r->size);
    double factor = r->c->scale * p, values = fmax(r->v_squares[k], r->out_squares[q]);
    return (pair){p, factor * (dp - r->deltas[q]),
                  factor * factor * r->dout_squares[q] * values / (double)r->size};
}

static double *log_sum_exp_of(const reference *r, int64_t sequence, int64_t query, int64_t head) {
    const attention_spec *spec = r->c->spec;
    return r->results.log_sum_exp + (sequence * spec->heads + head) * spec->length + query;
}

static void visit_query(const reference *r, int64_t q, double *p) {
    const attention_case *c = r->c;
    const attention_spec *spec = c->spec;
    int64_t head = q % spec->heads, query = q / spec->heads % spec->length;
    int64_t sequence = q / spec->heads / spec->length, keys = query + spec->earlier_keys + 1;
    int64_t step = spec->kv_heads, size = r->size;
    int64_t first = sequence * c->key_length * step + head / (spec->heads / step);
    const attention_rows out = r->results.out, dq = r->results.dq;

    double row_max = -INFINITY, sum = 0;
    for (int64_t j = 0; j < keys; j++) {
        p[j] = sees(c, sequence, query, j) ? score_of(r, q, first + j * step) : -INFINITY;
        if (p[j] > row_max) row_max = p[j];
    }
    *log_sum_exp_of(r, sequence, query, head) = row_max;
    if (row_max == -INFINITY) return;
    for (int64_t j = 0; j < keys; j++) sum += p[j] = p[j] == -INFINITY ? 0 : exp(p[j] - row_max);
    *log_sum_exp_of(r, sequence, query, head) += log(sum);
    for (int64_t j = 0, k = first; j < keys; j++, k += step) {
        if (p[j] == 0) continue;
        p[j] /= sum;
        op_add_scaled(out.values + q * size, p[j], r->v + k * size, size);
        out.floors[q] += p[j] * p[j] * r->v_squares[k];
    }
    r->out_squares[q] = op_dot(out.values + q * size, out.values + q * size, size);
    r->deltas[q] = op_dot(r->dout + q * size, out.values + q * size, size);
    for (int64_t j = 0, k = first; j < keys; j++, k += step) {
        if (p[j] == 0) continue;
        pair both = pair_of(r, q, k, p[j]);
        op_add_scaled(dq.values + q * size, both.dscore, r->k + k * size, size);
        dq.floors[q] += both.dscore_squared * r->k_squares[k];
    }
}

static void visit_key(const reference *r, int64_t k) {
    const attention_case *c = r->c;
    const attention_spec *spec = c->spec;
    int64_t group = spec->heads / spec->kv_heads, first_head = k % spec->kv_heads * group;
    int64_t key = k / spec->kv_heads % c->key_length, size = r->size;
    int64_t sequence = k / spec->kv_heads / c->key_length;
    const attention_rows dk = r->results.dk, dv = r->results.dv;
    for (int64_t query = 0; query < spec->length; query++) {
        if (!sees(c, sequence, query, key)) continue;
        for (int64_t head = first_head; head < first_head + group; head++) {
            int64_t q = (sequence * spec->length + query) * spec->heads + head;
            double p = exp(score_of(r, q, k) - *log_sum_exp_of(r, sequence, query, head));
            pair both = pair_of(r, q, k, p);
            op_add_scaled(dv.values + k * size, both.p, r->dout + q * size, size);
            op_add_scaled(dk.values + k * size, both.dscore, r->q + q * size, size);
            dv.floors[k] += both.p * both.p * r->dout_squares[q];
            dk.floors[k] += both.dscore_squared * r->q_squares[q];
        }
    }
}

static attention_rows make_rows(op_suite *suite, const op_tensor *like) {
    attention_rows rows = {.values = op_doubles(suite, like->rows * like->columns)};
    rows.floors = op_doubles(suite, like->rows);
    return rows;
}

attention_results op_attention_reference(op_suite *suite, const attention_case *c) {
    enum { TEAMS = 128 };
    const op_tensor *q = c->values[ATTENTION_Q], *k = c->values[ATTENTION_K];
    const op_tensor *v = c->values[ATTENTION_V], *dout = c->gradients[ATTENTION_OUT];
    reference r = {c,
                   c->spec->head_size,
                   .q = q->values,
                   .k = k->values,
                   .v = v->values,
                   .dout = dout->values};
    r.q_squares = op_row_squares(suite, q);
    r.k_squares = op_row_squares(suite, k);
    r.v_squares = op_row_squares(suite, v);
    r.dout_squares = op_row_squares(suite, dout);
    r.scores = op_doubles(suite, TEAMS * c->key_length);
    r.out_squares = op_doubles(suite, q->rows);
    r.deltas = op_doubles(suite, q->rows);
    r.results = (attention_results){make_rows(suite, q), make_rows(suite, q), make_rows(suite, k),
                                    make_rows(suite, k), op_doubles(suite, q->rows)};

#pragma omp parallel if (q->rows * c->key_length > OP_PARALLEL_WORK / 8)
    {
#pragma omp for schedule(dynamic)
        for (int64_t team = 0; team < TEAMS; team++) {
            for (int64_t row = team; row < q->rows; row += TEAMS) {
                visit_query(&r, row, r.scores + team * c->key_length);
            }
        }
#pragma omp for schedule(dynamic, 8)
        for (int64_t row = 0; row < k->rows; row++) visit_key(&r, row);
    }
    op_take_roots(r.results.out.floors, q->rows);
    op_take_roots(r.results.dq.floors, q->rows);
    op_take_roots(r.results.dk.floors, k->rows);
    op_take_roots(r.results.dv.floors, k->rows);
    return r.results;
}
