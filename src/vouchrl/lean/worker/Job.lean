import Lean

/-!
What is sent to a process that elaborates a file, and what it sends back.

Both paths share this module and all others but `Compiler`, `Steps`, `Fork` and `Main`. Shared modules have to compile
on every Lean since 4.9, so they keep to names that have not changed: `PersistentHashMap` rather than `Std.HashMap`,
`env.constants` rather than `Kernel.Environment`, and no positions in strings.
-/
open Lean

namespace Vouch

/-- A stable code, and what it is about. -/
structure Refusal where
  code : String
  detail : String
  deriving ToJson, FromJson, Inhabited

structure Note where
  severity : String
  line : Nat
  column : Nat
  text : String
  deriving ToJson, FromJson

/-- What is said of a file, beside its declarations. A candidate's report can only ever count against it. -/
structure Report where
  stage : String := ""
  refusal : Option Refusal := none
  messages : Array Note := #[]
  deriving ToJson, FromJson, Inhabited

def stopped (stage code detail : String) (messages : Array Note := #[]) : Report :=
  { stage, refusal := some ⟨code, detail⟩, messages }

/-- Two reasons are not held against a candidate, so no process in which one has run may give them. -/
def Report.vetted (report : Report) : Report :=
  let isExcuse := report.refusal.any fun why => why.code == "bad_statement" || why.code == "worker_died"
  if isExcuse then stopped "elaboration" "crashed" "its report is forged" else report

structure Limits where
  milliseconds : Nat
  mebibytes : Nat
  /-- The most that `maxHeartbeats` may be set to, or 0 for no cap. -/
  heartbeats : Nat
  deriving ToJson, FromJson

structure Job where
  source : String
  limits : Limits
  /-- Statements have a process in which no candidate runs, so that none can change what is to be proved. -/
  isStatement : Bool := false
  /-- Whether it needs a process that no other job has used or will use. -/
  isApart : Bool := false
  gated : Bool := false
  /-- The commands within so many bytes are the statement's own, and pass the gate. -/
  trusted : Nat := 0
  /-- Whether Lean's kernel checks each declaration as it is made. The audit's checks them in any case. -/
  checked : Bool := true
  /-- Whether the declarations are sent back. -/
  wanted : Bool := true
  deriving ToJson, FromJson

def mentions (text part : String) : Bool := (text.splitOn part).length > 1

def lastPart (name : Name) : String := match name.eraseMacroScopes with | .str _ s => s | _ => ""

def parseJson (α : Type) [FromJson α] (text : String) : IO α := IO.ofExcept (Json.parse text >>= fromJson?)

/-- Runs `action` with no limit on heartbeats. The process has limits of its own. -/
def runCore {α : Type} (env : Environment) (action : CoreM α) : IO (α × Environment) := do
  let options := (({} : Options).set `maxHeartbeats (0 : Nat)).set `maxRecDepth (1000000 : Nat)
  let options := options.setBool `Elab.async false
  let context : Core.Context := { fileName := "proof.lean", fileMap := default, options, maxHeartbeats := 0 }
  let (result, state) ← action.toIO context { env }
  return (result, state.env)

end Vouch
