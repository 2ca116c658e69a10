import Portable

/-! What `lean --run` is given. All else is compiled beforehand. -/

unsafe def main (arguments : List String) : IO UInt32 := Vouch.Portable.main arguments
