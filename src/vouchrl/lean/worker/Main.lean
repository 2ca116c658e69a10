import Audit
import Fork

/-!
The worker. It imports the modules named by its arguments, and then answers each line of JSON with one.

Each candidate is elaborated in a fork, which sends back declarations. The verdict is reached here, out of its reach.
-/
open Lean Vouch

structure Request where
  id : Nat
  statement : String
  code : String
  milliseconds : Nat
  statementMilliseconds : Nat
  mebibytes : Nat
  gate : Bool
  audit : Bool
  freshFork : Bool
  deriving FromJson

structure Answer extends Report where
  outcome : String
  deriving ToJson

def answerOf (report : Report) : Answer :=
  let outcome := match report.refusal.map (·.code) with
    | none => "accepted"
    | some "time_limit" => "timeout"
    | some "worker_died" | some "bad_statement" => "error"
    | _ => "rejected"
  { report with outcome }

/-- What the kernel may spend on a declaration that no fork has checked: about a second. -/
def uncheckedHeartbeats : USize := 20_000_000

def cachedStatements := 32

/-- How many bytes both begin with. So far the candidate only repeats the statement, which is the user's own. -/
def sharedStart (statement code : String) : Nat :=
  let (a, b) := (statement.toUTF8, code.toUTF8)
  (List.range a.size).find? (fun place => a[place]? != b[place]?) |>.getD a.size

def decoded (bytes : ByteArray) : AuditM (Array Declaration) := do
  match ← (Codec.decode bytes).toBaseIO with
  | .ok declarations => return declarations
  | .error error => throw ⟨"crashed", toString error⟩

unsafe def reference (base : Base) (cache : IO.Ref (Array (String × Reference))) (request : Request) : ExceptT Report IO Reference := do
  if let some (_, known) := (← cache.get).find? (·.1 == request.statement) then return known
  let (report, bytes) ← Fork.run .statements base.env { source := request.statement } request.statementMilliseconds request.mebibytes
  let bad (detail : String) := stopped "statement" "bad_statement" detail report.messages
  if let some why := report.refusal then
    throw (if why.code == "worker_died" then report else bad s!"it does not compile ({why.code})")
  match ← (decoded bytes >>= Reference.of base).run with
  | .error why => throw (bad (if why.code == "missing_target" then why.detail else s!"what it says rests on {why.detail}"))
  | .ok new =>
    cache.modify fun kept => (kept.extract (kept.size + 1 - cachedStatements)).push (request.statement, new)
    return new

/-- Without a `reference` there is no audit, and the candidate only has to compile. -/
unsafe def attempt (base : Base) (reference : Option Reference) (request : Request) (checked : Bool) : IO Report := do
  let trusted := sharedStart request.statement request.code
  let job := { source := request.code, gated := request.gate, trusted, checked, wanted := reference.isSome }
  -- Past the gate a candidate can run code, and so could leave something behind for the next.
  let isApart := request.freshFork || !request.gate
  if isApart then discard (Fork.reap .candidates)
  let (report, bytes) ← Fork.run .candidates base.env job request.milliseconds request.mebibytes
  if isApart then discard (Fork.reap .candidates)
  let some reference := reference.filter fun _ => report.refusal.isNone | return report
  Fork.limit (max request.milliseconds 5000).toUInt32 request.mebibytes.toUInt32
  match ← (decoded bytes >>= audit base reference (if checked then 0 else uncheckedHeartbeats)).run with
  | .ok () => return report
  | .error why => return { report with stage := "audit", refusal := why }

/--
The kernel usually runs once, in the audit. Where that fails the candidate is elaborated again with the kernel on, as
`lean` would: a tactic may have wanted its answer, and a costly check should use up a fork and not the worker.
-/
unsafe def answer (base : Base) (cache : IO.Ref (Array (String × Reference))) (request : Request) : IO Report := do
  unless request.audit do return ← attempt base none request true
  match ← (reference base cache request).run with
  | .error report => return report
  | .ok wanted =>
    let asksKernel := request.code.contains "kernel"
    let first ← attempt base wanted request asksKernel
    if asksKernel || first.refusal.all (·.code != "kernel_error") then return first
    attempt base wanted request true

/-- Whatever Lean sets up at first use is set up here once, and not in every fork. -/
def warmUp := "
theorem warm₁ (a b : Nat) (xs : List Nat) : a + b + a = 2 * a + b ∧ (xs ++ []).length = xs.length := by
  refine ⟨by omega, ?_⟩
  induction xs with
  | nil => rfl
  | cons x xs ih => simp
theorem warm₂ (a b : Int) (h : a < b) : a + 1 ≤ b ∧ 2 + 2 = 4 := ⟨by grind, by decide⟩
def warm₃ : Nat → Nat | 0 => 0 | n + 1 => warm₃ n + 1
theorem warm₄ (n : Nat) : warm₃ n = n := by induction n <;> simp_all [warm₃] <;> rw [Nat.add_comm]"

/-- The index of the library costs seconds, so it is built only once a candidate searches. -/
def warmUpSearch := "theorem warm (a b : Nat) : a * b = b * a := by exact?"

unsafe def main (modules : List String) : IO UInt32 := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  let say (json : Json) : IO Unit := do output.putStrLn json.compress; output.flush
  discard (IO.setStdout (← IO.getStderr))
  Fork.start
  searchPathRef.set (System.SearchPath.parse ((← IO.getEnv "LEAN_PATH").getD ""))
  enableInitializersExecution
  let imports := ("Init" :: modules).toArray.map fun name => { module := name.toName }
  let env ← match ← (importModules imports {} (leakEnv := true) (loadExts := true)).toBaseIO with
    | .ok env => pure (env.setMainModule `Proof)
    | .error error => say (json% { failure: $(toString error) }); return 1
  let base : Base := { env, clean := ← IO.mkRef {} }
  let cache ← IO.mkRef #[]
  let warm (source : String) : IO Unit := do discard (elaborate env (← IO.mkRef none) { source, gated := true })
  warm warmUp
  say (json% { ready: true })
  let mut canSearch := false
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    let request : Request ← IO.ofExcept (Json.parse line >>= fromJson?)
    if !canSearch && ["exact?", "apply?"].any fun (word : String) => request.code.contains word then
      warm warmUpSearch
      discard (Fork.reap .candidates)
      canSearch := true
    let report ← answer base cache request
    Fork.limit 0 0
    say ((toJson (answerOf report)).setObjVal! "id" (toJson request.id))
  return 0
