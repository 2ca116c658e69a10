/* A policy that patches one byte of RISC-V code, and that writes its own successor when given a reward.
 *
 * Its weights are the last bytes of its own file, and the heads are the last of those. A child is that file with other
 * heads. The sizes and limits come from blob.py, as definitions on the compiler's command line.
 *
 * Weights are floats, and all that is computed from them is in doubles. In floats, the order of sums alone moves a
 * lineage away from PyTorch's by more than the audit's tolerance within ten steps. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the blob is little-endian"
#endif

enum { WINDOW = 256, NONE = WINDOW, FEATURES = CODE + 32 + 1, LONGEST_COMMAND = 1024 };
enum { BAD_INPUT = 2, FAULT = 3 };

struct encoder {
    float embedding[WORDS * EMBEDDING];
    float gru_input[EMBEDDING * 3 * TEXT], gru_input_bias[3 * TEXT];
    float gru_state[TEXT * 3 * TEXT], gru_state_bias[3 * TEXT];
    float from_text[TEXT * HIDDEN], from_bits[32 * HIDDEN], hidden_bias[HIDDEN];
    float to_code[HIDDEN * CODE], code_bias[CODE];
};

struct heads {
    float none[TEXT + 1], position[4 * FEATURES], bits[4 * 8 * FEATURES];
};

struct weights {
    char magic[16];
    uint32_t format, encoder_count, head_count, unused;
    uint32_t vocabulary[WORDS];
    struct encoder encoder;
    struct heads heads;
};

/* What the policy makes of one command and window. */
struct view {
    unsigned char window[WINDOW + 1];
    int length;
    double text[TEXT + 1], features[WINDOW / 4][FEATURES];
    double log_position[WINDOW + 1];
};

static const unsigned char *self;
static size_t self_size;
static const struct weights *weights;

static _Noreturn void refuse(int status, const char *message) {
    fprintf(stderr, "error: %s\n", message);
    printf("{\"error\": \"%s\", \"exit_code\": %d}\n", message, status);
    exit(status);
}

static _Noreturn void refuse_with_cause(int status, const char *message) {
    char line[256];
    snprintf(line, sizeof line, "%s: %s", message, strerror(errno));
    refuse(status, line);
}

static void map_self(const char *name) {
    struct stat about;
    int file = open("/proc/self/exe", O_RDONLY);
    if (file < 0) file = open(name, O_RDONLY);
    if (file < 0 || fstat(file, &about)) refuse_with_cause(FAULT, "cannot read its own file");
    self_size = (size_t)about.st_size;
    self = mmap(NULL, self_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    if (self == MAP_FAILED) refuse_with_cause(FAULT, "cannot read its own file");
    close(file);
    if (self_size < sizeof *weights || (self_size - sizeof *weights) % 64) refuse(FAULT, "its weights are missing");
    weights = (const struct weights *)(self + self_size - sizeof *weights);
    if (memcmp(weights->magic, "vouchrl policy\0", 16) || weights->format != BLOB_FORMAT ||
        weights->encoder_count != sizeof weights->encoder / 4 || weights->head_count != sizeof weights->heads / 4)
        refuse(FAULT, "its weights are missing, or of another format");
}

/* ---- Arguments ---- */

static uint64_t whole_number(const char *text, uint64_t most, const char *complaint) {
    errno = 0;
    unsigned long long value = strtoull(text, NULL, 10);
    if (!*text || text[strspn(text, "0123456789")] || errno || value > most) refuse(BAD_INPUT, complaint);
    return value;
}

static double real_number(const char *text, const char *complaint) {
    char *end;
    double value = strtod(text, &end);
    if (!*text || *end || text[strspn(text, "0123456789+-.eE")] || !isfinite(value)) refuse(BAD_INPUT, complaint);
    return value;
}

static void read_window(struct view *view, const char *path) {
    int file = open(path, O_RDONLY);
    if (file < 0) refuse_with_cause(BAD_INPUT, "cannot read WINDOW");
    for (ssize_t got = 1; got && view->length <= WINDOW; view->length += (int)got)
        if ((got = read(file, view->window + view->length, (size_t)(WINDOW + 1 - view->length))) < 0)
            refuse_with_cause(BAD_INPUT, "cannot read WINDOW");
    close(file);
    if (view->length > WINDOW) refuse(BAD_INPUT, "WINDOW is longer than 256 bytes");
}

static int position_in(const struct view *view, const char *text) {
    const char *complaint = "POSITION must be a byte of the window, or 256 for none";
    int position = (int)whole_number(text, NONE, complaint);
    if (position != NONE && position >= view->length) refuse(BAD_INPUT, complaint);
    return position;
}

/* ---- The encoder ---- */

/* Row by row, which vectorises without reordering any sum, so that every processor gives the same bits. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
__attribute__((target_clones("avx2", "default")))
#endif
static void add_product(double *restrict out, int width, const double *restrict in, int height,
                        const float *restrict matrix) {
    for (int row = 0; row < height; row++)
        if (in[row] != 0)
            for (int column = 0; column < width; column++) out[column] += in[row] * matrix[row * width + column];
}

static void widen(double *out, const float *values, int count) {
    for (int i = 0; i < count; i++) out[i] = values[i];
}

static void affine(double *out, int width, const float *bias, const double *in, int height, const float *matrix) {
    widen(out, bias, width);
    add_product(out, width, in, height, matrix);
}

static void rectify(double *values, int count) {
    for (int i = 0; i < count; i++) values[i] = values[i] < 0 ? 0 : values[i];
}

static void squash(double *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += values[i] * values[i];
    double scale = 1 / sqrt(1 + sum / (CODE_NORM * CODE_NORM));
    for (int i = 0; i < count; i++) values[i] *= scale;
}

static double logistic(double x) { return 1 / (1 + exp(-x)); }

/* One step of the GRU. The text's features are each unit's greatest value, or 0. */
static void read_word(struct view *view, double *state, uint32_t hash) {
    const struct encoder *encoder = &weights->encoder;
    double embedding[EMBEDDING], input[3 * TEXT], recurrent[3 * TEXT];
    int token = 0;
    while (token < WORDS && weights->vocabulary[token] != hash) token++;
    widen(embedding, encoder->embedding + token % WORDS * EMBEDDING, EMBEDDING);
    affine(input, 3 * TEXT, encoder->gru_input_bias, embedding, EMBEDDING, encoder->gru_input);
    affine(recurrent, 3 * TEXT, encoder->gru_state_bias, state, TEXT, encoder->gru_state);
    for (int i = 0; i < TEXT; i++) {
        double reset = logistic(input[i] + recurrent[i]), update = logistic(input[TEXT + i] + recurrent[TEXT + i]);
        double fresh = 2 * logistic(2 * (input[2 * TEXT + i] + reset * recurrent[2 * TEXT + i])) - 1; /* tanh */
        state[i] = (1 - update) * fresh + update * state[i];
        if (!(state[i] <= view->text[i])) view->text[i] = state[i];
    }
}

/* The words are those of `word_hashes` in blob.py. */
static void read_command(struct view *view, const char *command) {
    const uint32_t empty = 2166136261u, prime = 16777619u;
    double state[TEXT] = {0};
    uint32_t hash = empty;
    int in_word = 0, after_comma = 0;
    if (strlen(command) > LONGEST_COMMAND) refuse(BAD_INPUT, "COMMAND is longer than 1,024 bytes");
    for (const char *next = command;; next++) {
        char letter = *next >= 'A' && *next <= 'Z' ? (char)(*next + 32) : *next;
        if (!strncmp(next, "\xe2\x80\x99", 3)) {
            next += 2;
        } else if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9')) {
            hash = (hash ^ (uint32_t)letter) * prime;
            in_word = 1, after_comma = 0;
        } else if (letter != '\'') {
            if (in_word) read_word(view, state, hash);
            hash = empty, in_word = 0;
            if (!letter) break;
            if (!after_comma && strchr(",;.:!?-", letter)) read_word(view, state, (empty ^ ',') * prime), after_comma = 1;
        }
    }
    view->text[TEXT] = 1;
}

static void read_code(struct view *view) {
    const struct encoder *encoder = &weights->encoder;
    double asked[HIDDEN], hidden[HIDDEN];
    affine(asked, HIDDEN, encoder->hidden_bias, view->text, TEXT, encoder->from_text);
    for (int start = 0; start < view->length; start += 4) {
        double *features = view->features[start / 4], *bits = features + CODE;
        for (int bit = 0; bit < 32; bit++) bits[bit] = view->window[start + bit / 8] >> bit % 8 & 1 ? 1 : -1;
        memcpy(hidden, asked, sizeof hidden);
        add_product(hidden, HIDDEN, bits, 32, encoder->from_bits);
        rectify(hidden, HIDDEN);
        affine(features, CODE, encoder->code_bias, hidden, HIDDEN, encoder->to_code);
        rectify(features, CODE);
        squash(features, CODE);
        features[FEATURES - 1] = 1;
    }
}

/* ---- The heads ---- */

static double dot(const float *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    if (!isfinite(sum)) refuse(FAULT, "its weights give a number that is not finite");
    return sum;
}

static void look(struct view *view, const char *command, const char *window) {
    double *logs = view->log_position, total = 0;
    read_window(view, window);
    read_command(view, command);
    read_code(view);
    double most = logs[NONE] = dot(weights->heads.none, view->text, TEXT + 1);
    for (int at = 0; at < WINDOW; at++) {
        logs[at] = at < view->length ? dot(weights->heads.position + at % 4 * FEATURES, view->features[at / 4], FEATURES)
                                     : -INFINITY;
        most = fmax(most, logs[at]);
    }
    for (int at = 0; at <= NONE; at++) total += exp(logs[at] - most);
    for (int at = 0; at <= NONE; at++) logs[at] -= most + log(total);
}

static int bit_row(int position, int bit) { return (position % 4 * 8 + bit) * FEATURES; }

static double bit_logit(const struct view *view, int position, int bit) {
    return dot(weights->heads.bits + bit_row(position, bit), view->features[position / 4], FEATURES);
}

static double log_logistic(double x) { return fmin(x, 0) - log1p(exp(-fabs(x))); }

static double bit_probability(const struct view *view, int position, int bit) {
    return exp(log_logistic(bit_logit(view, position, bit)));
}

static double log_probability(const struct view *view, int position, int byte) {
    double sum = view->log_position[position];
    for (int bit = 0; bit < 8 && position != NONE; bit++)
        sum += log_logistic((byte >> bit & 1 ? 1 : -1) * bit_logit(view, position, bit));
    return sum;
}

/* ---- Acting ---- */

/* SplitMix64, as a number from 0 up to 1. */
static double uniform(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (double)((z ^ z >> 31) >> 11) / 9007199254740992.0;
}

/* Greedily, it is the first of the likeliest. */
static int choose_position(const struct view *view, uint64_t *random) {
    double left = random ? uniform(random) : INFINITY, most = 0;
    for (int at = 0; at <= NONE; at++) {
        if ((left -= exp(view->log_position[at])) < 0) return at;
        most = fmax(most, exp(view->log_position[at]));
    }
    int first = 0;
    while (exp(view->log_position[first]) < most - TIE) first++;
    return first;
}

static void act(const struct view *view, uint64_t *random) {
    int position = choose_position(view, random), byte = 0;
    double certainty = exp(view->log_position[position]);
    printf("{\"bit_probabilities\": [");
    for (int bit = 0; bit < 8 && position != NONE; bit++) {
        double one = bit_probability(view, position, bit);
        int is_set = random ? uniform(random) < one : one > 0.5;
        byte |= is_set << bit;
        certainty = fmin(certainty, is_set ? one : 1 - one);
        printf("%s%.9g", bit ? ", " : "", one);
    }
    printf("], \"position_probabilities\": [");
    for (int at = 0; at <= NONE; at++) printf("%s%.9g", at ? ", " : "", exp(view->log_position[at]));
    int edits = position != NONE && byte != view->window[position] && certainty >= CERTAIN;
    printf("], \"log_probability\": %.17g, \"raw\": {\"position\": %d, \"byte\": %d}, ",
           log_probability(view, position, byte), position, byte);
    printf("\"gated\": {\"position\": %d, \"byte\": %d}}\n", edits ? position : NONE, edits ? byte : 0);
}

/* ---- Learning ---- */

static double clamp(double value, double limit) { return fmax(-limit, fmin(value, limit)); }

static void nudge(float *row, const double *gradient, int count, double scale) {
    for (int i = 0; i < count; i++) {
        double change = clamp(scale * gradient[i], MOST_CHANGE);
        if (change != 0) row[i] = (float)clamp(row[i] + change, MOST_WEIGHT);
    }
}

static void accumulate(double *gradient, const double *features, int count, double surprise) {
    for (int i = 0; i < count; i++) gradient[i] += surprise * features[i];
}

/* Each head moves by `scale` times the gradient of the action's log-probability. */
static void learn(struct heads *heads, const struct view *view, int position, int byte, double scale) {
    double none[TEXT + 1] = {0}, lanes[4 * FEATURES] = {0};
    accumulate(none, view->text, TEXT + 1, (position == NONE) - exp(view->log_position[NONE]));
    for (int at = 0; at < view->length; at++)
        accumulate(lanes + at % 4 * FEATURES, view->features[at / 4], FEATURES, (position == at) - exp(view->log_position[at]));
    nudge(heads->none, none, TEXT + 1, scale);
    nudge(heads->position, lanes, 4 * FEATURES, scale);
    for (int bit = 0; bit < 8 && position != NONE; bit++) {
        double row[FEATURES] = {0};
        accumulate(row, view->features[position / 4], FEATURES, (byte >> bit & 1) - bit_probability(view, position, bit));
        nudge(heads->bits + bit_row(position, bit), row, FEATURES, scale);
    }
}

static int write_all(int file, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t wrote = write(file, (const char *)data + done, size - done);
        if (wrote < 0) return -1;
        done += (size_t)wrote;
    }
    return 0;
}

/* The child appears whole or not at all, and nothing that has its name is replaced. */
static void write_child(const char *path, const struct heads *heads) {
    char partial[PATH_MAX];
    if (!*path || snprintf(partial, sizeof partial, "%s.XXXXXX", path) >= (int)sizeof partial)
        refuse(BAD_INPUT, "CHILD is not a usable path");
    signal(SIGXFSZ, SIG_IGN);
    int file = mkstemp(partial);
    if (file < 0) refuse_with_cause(BAD_INPUT, "cannot write CHILD");
    (void)!fallocate(file, 0, 0, (off_t)self_size); /* only for speed */
    mode_t mask = umask(0);
    int failed = write_all(file, self, self_size - sizeof *heads) || write_all(file, heads, sizeof *heads) ||
                 fchmod(file, 0777 & ~mask) || close(file);
    if (!failed && !renameat2(AT_FDCWD, partial, AT_FDCWD, path, RENAME_NOREPLACE)) return;
    failed = failed || link(partial, path); /* for file systems that cannot rename so, such as NFS */
    int cause = errno;
    unlink(partial);
    errno = cause;
    if (failed) refuse_with_cause(cause == EEXIST ? BAD_INPUT : FAULT, "cannot write CHILD");
}

static void feed_back(const struct view *view, int position, int byte, char **arguments) {
    static struct heads heads;
    double reward = real_number(arguments[0], "REWARD must be a finite decimal number");
    double rate = real_number(arguments[1], "RATE must be a finite decimal number");
    if (rate < 0 || !isfinite(reward * rate)) refuse(BAD_INPUT, "RATE must be 0 or more, and REWARD times RATE finite");
    double before = log_probability(view, position, byte);
    heads = weights->heads;
    learn(&heads, view, position, byte, reward * rate);
    write_child(arguments[3], &heads);
    printf("{\"log_probability\": %.17g, \"changed\": %s}\n", before,
           memcmp(&heads, &weights->heads, sizeof heads) ? "true" : "false");
}

/* ---- The command line ---- */

static void dump(const char *name, const float *values, size_t count) {
    printf(", \"%s\": [", name);
    for (size_t i = 0; i < count; i++) printf(isfinite(values[i]) ? "%s%.9g" : "%snull", i ? ", " : "", (double)values[i]);
    printf("]");
}

static void dump_weights(void) {
#define DUMP(part, name) dump(#name, weights->part.name, sizeof weights->part.name / sizeof(float))
    printf("{\"format\": %d, \"vocabulary\": [", BLOB_FORMAT);
    for (int i = 0; i < WORDS; i++) printf("%s%lu", i ? ", " : "", (unsigned long)weights->vocabulary[i]);
    printf("]");
    DUMP(encoder, embedding), DUMP(encoder, gru_input), DUMP(encoder, gru_input_bias), DUMP(encoder, gru_state);
    DUMP(encoder, gru_state_bias), DUMP(encoder, from_text), DUMP(encoder, from_bits), DUMP(encoder, hidden_bias);
    DUMP(encoder, to_code), DUMP(encoder, code_bias), DUMP(heads, none), DUMP(heads, position), DUMP(heads, bits);
    printf("}\n");
}

int main(int count, char **words) {
    static struct view view;
    const char *usage = "use --act COMMAND WINDOW [[--seed] SEED], --prob COMMAND WINDOW POSITION BYTE, "
                        "--feedback COMMAND WINDOW POSITION BYTE REWARD RATE -o CHILD, or --dump-weights";
    const char *mode = count > 1 ? words[1] : "";
    int is_feedback = !strcmp(mode, "--feedback") && count == 10 && !strcmp(words[8], "-o");
    map_self(count ? words[0] : "");
    if (!strcmp(mode, "--help") && count == 2) {
        printf("{\"usage\": \"%s\"}\n", usage);
    } else if (!strcmp(mode, "--dump-weights") && count == 2) {
        dump_weights();
    } else if (!strcmp(mode, "--act") && (count == 4 || count == 5 || (count == 6 && !strcmp(words[4], "--seed")))) {
        uint64_t seed = count > 4 ? whole_number(words[count - 1], UINT64_MAX, "SEED must be a whole number under 2^64") : 0;
        look(&view, words[2], words[3]);
        act(&view, count > 4 ? &seed : NULL);
    } else if (is_feedback || (!strcmp(mode, "--prob") && count == 6)) {
        look(&view, words[2], words[3]);
        int position = position_in(&view, words[4]), byte = (int)whole_number(words[5], 255, "BYTE must be 0 to 255");
        if (is_feedback)
            feed_back(&view, position, byte, words + 6);
        else
            printf("{\"log_probability\": %.17g}\n", log_probability(&view, position, byte));
    } else {
        refuse(BAD_INPUT, usage);
    }
    return fflush(stdout) ? FAULT : 0;
}
