import Audit
import Codec

/-! From a request to its verdict. Files are elaborated in other processes, which send back declarations. -/
open Lean

namespace Vouch

structure Request where
  id : Nat
  statement : String
  /-- Whether the definitions that the statement leaves to `sorry` are targets. -/
  definitions : Bool
  /-- Without it, the statement is checked alone. -/
  code : Option String
  limits : Limits
  statementMilliseconds : Nat
  rules : Rules
  gate : Bool
  audit : Bool
  freshFork : Bool
  /-- Whether a tactic of the code may want the kernel's answer. -/
  asksKernel : Bool
  deriving FromJson

/-- What differs between the fast worker and the portable path. -/
structure Engine where
  base : Base
  /-- Has another process perform a job, with the claims that it is to evaluate. -/
  run : Job → ByteArray → IO (Report × ByteArray)
  /-- Holds this process to the limits, from now until it answers or runs a job. -/
  limit : Limits → IO Unit
  references : IO.Ref (Array ((String × Rules) × Reference))

def cachedStatements := 32

/-- How many bytes both begin with. So far the candidate only repeats the statement, which is the user's own. -/
def sharedStart (statement code : String) : Nat := Id.run do
  let (a, b) := (statement.toUTF8, code.toUTF8)
  for place in [0:a.size] do
    if place ≥ b.size || a.get! place != b.get! place then return place
  return a.size

def decoded (bytes : ByteArray) : AuditM (Array Declaration) := do
  match ← (Codec.decode bytes).toBaseIO with
  | .ok declarations => return declarations
  | .error error => throw ⟨"crashed", toString error⟩

unsafe def reference (engine : Engine) (request : Request) : ExceptT Report IO Reference := do
  let key := (request.statement, request.rules)
  if let some (_, known) := (← engine.references.get).find? (·.1 == key) then return known
  let limits := { request.limits with milliseconds := request.statementMilliseconds }
  let (report, bytes) ← engine.run { source := request.statement, limits, isStatement := true } ByteArray.empty
  let bad (detail : String) := stopped "statement" "bad_statement" detail report.messages
  if let some why := report.refusal then
    throw (if why.code == "worker_died" then report else bad s!"it does not compile ({why.code})")
  match ← (decoded bytes >>= Reference.of engine.base request.rules request.statement request.definitions).run with
  | .error why => throw (bad (if why.code == "bad_statement" then why.detail else s!"what it says rests on {why.detail}"))
  | .ok new =>
    engine.references.modify fun kept =>
      (kept.extract (kept.size + 1 - cachedStatements) kept.size).push (key, new)
    return new

/-- A report, and the axioms beyond the standard ones that an accepted proof rests on. -/
abbrev Finding := Report × Array Name

/-- Without a `reference` there is no audit, and the candidate only has to compile. -/
unsafe def attempt (engine : Engine) (reference : Option Reference) (request : Request) (code : String) (checked : Bool) :
    IO Finding := do
  let job : Job := {
    source := code, limits := request.limits, isApart := request.freshFork || !request.gate, gated := request.gate,
    trusted := sharedStart request.statement code, checked, wanted := reference.isSome }
  let (report, bytes) ← engine.run job ByteArray.empty
  let some reference := reference.filter fun _ => report.refusal.isNone | return (report, #[])
  engine.limit { request.limits with milliseconds := max request.limits.milliseconds 5000 }
  match ← (decoded bytes >>= audit engine.base request.rules reference checked).run with
  | .error why => return ({ report with stage := "audit", refusal := some why }, #[])
  | .ok assumed =>
    unless assumed.claims.isEmpty do
      let job : Job := { source := request.statement, isApart := true, wanted := false, limits := request.limits }
      let (evaluated, _) ← engine.run job (← Codec.encode assumed.claims)
      if evaluated.refusal.isSome then return ({ report with stage := "audit", refusal := evaluated.refusal }, #[])
    return (report, assumed.axioms)

/--
The kernel usually runs once, in the audit. Where that fails the candidate is elaborated again with the kernel on, as
`lean` would: a tactic may have wanted its answer, and a costly check should use up a fork and not the worker.
-/
unsafe def judge (engine : Engine) (request : Request) : IO Finding := do
  if let some code := request.code.filter fun _ => !request.audit then return ← attempt engine none request code true
  match ← (reference engine request).run, request.code with
  | .error report, _ => return (report, #[])
  | .ok _, none => return ({}, #[])
  | .ok wanted, some code =>
    let first ← attempt engine (some wanted) request code request.asksKernel
    if request.asksKernel || first.1.refusal.all (·.code != "kernel_error") then return first
    attempt engine (some wanted) request code true

/-- Sends one line of JSON. -/
def say (output : IO.FS.Stream) (fields : List (String × Json)) : IO Unit := do
  output.putStr ((Json.mkObj fields).compress ++ "\n")
  output.flush

/-- Answers each line of `input` with one. -/
unsafe def serve (input output : IO.FS.Stream) (find : Request → IO Finding) : IO Unit := do
  say output [("ready", toJson true)]
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    let request ← parseJson Request line
    let (report, axioms) ← find request
    say output [("id", toJson request.id), ("report", toJson report), ("axioms", toJson (axioms.map toString))]

end Vouch
